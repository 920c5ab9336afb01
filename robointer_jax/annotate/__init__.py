"""RoboInter-Tool's pipeline: proposals, tracking, calibration and the review page."""
