"""What all kinds of result share: their base class, findings, verdicts and exports."""
