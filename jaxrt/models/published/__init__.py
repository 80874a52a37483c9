"""How published models spell their configs and their tensors' names."""
