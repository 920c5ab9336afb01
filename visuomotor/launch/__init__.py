"""Runs `visuomotor train` on Cloud TPU VMs, GKE and Slurm. docs/launch.md is the manual."""
