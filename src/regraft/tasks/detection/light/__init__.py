"""The default detector: small heads on a frozen encoder."""
