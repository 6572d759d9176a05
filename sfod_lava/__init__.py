"""The spikes you trained are the spikes that run, and the energy is counted from those spikes."""
