"""What a run does: train online or offline, evaluate, probe and record play."""
