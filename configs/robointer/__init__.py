"""RoboInter: planners and executors."""
