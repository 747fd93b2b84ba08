"""The hopper family: TMA and wgmma, with a role for each warp."""
