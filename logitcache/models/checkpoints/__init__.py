"""ARCHITECTURE@FILE: finds a network's weights and settings in anybody's checkpoint."""
