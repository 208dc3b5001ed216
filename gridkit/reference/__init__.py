"""A plain-PyTorch twin of every operator, written to be obviously right."""
