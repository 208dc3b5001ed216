"""What is here: the machine, binary files and Python environments. No torch."""
