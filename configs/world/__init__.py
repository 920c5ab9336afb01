"""RoboInter-World: video models that traces steer."""
