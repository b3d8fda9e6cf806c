"""What `gw.cuda` offers: instructions that only NVIDIA's GPUs have."""
