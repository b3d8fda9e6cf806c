"""What is found out about the code before it is reversed."""
