"""The Hopper kernel: warp roles, WGMMA issue and the accumulator layout."""
