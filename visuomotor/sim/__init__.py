"""Simulators: demonstrations, and closed-loop evaluation."""
