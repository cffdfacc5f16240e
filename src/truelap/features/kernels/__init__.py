"""What limits each kernel of a call: rules over its launch, its roofline and its counters."""
