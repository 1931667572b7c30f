"""Works out the sizes of a step's tensors, from what is checked about its inputs."""
