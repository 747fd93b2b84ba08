"""The hopper family: TMA and wgmma, warp-specialized and persistent."""
