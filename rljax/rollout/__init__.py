"""Generation: the engine on the device, and the scheduler and buffer on the host."""
