"""What users hold on the host: contexts, tensors' operations, textures and timing."""
