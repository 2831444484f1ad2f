"""The real loop, scheduler and tiers over a fake device. One seed picks settings, load and faults."""
