"""RoboInter-VQA: its tasks, their generators, its files and its scores."""
