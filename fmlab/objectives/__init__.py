"""What training minimises, and how the network's output is parameterised."""
