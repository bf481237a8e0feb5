"""The Blackwell kernel: warp roles, tcgen05 issue, and tensor memory."""
