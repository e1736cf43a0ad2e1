"""Pretrained models from the Hugging Face Hub or a folder, with the head that the task needs."""
