"""The card and its software: the driver, libraries, NVRTC, launches, timing and the disk cache."""
