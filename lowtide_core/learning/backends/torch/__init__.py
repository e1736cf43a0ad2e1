"""Training on PyTorch. Import these modules inside functions, so that a device loads torch only to train."""
