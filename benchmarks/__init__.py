"""Speed against peers and against the hardware. The last line that each benchmark prints is JSON."""
