"""The libraries that do the arithmetic of training, one a folder."""
