"""Error feedback: quantizing with the moments of a layer's inputs."""
