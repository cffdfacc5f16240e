"""What limits each kernel of a call: rules over its launch, and over its operator's roofline."""
