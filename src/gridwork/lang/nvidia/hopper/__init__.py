"""The instructions that came with sm_90: barriers in memory, bulk tensor copies, warpgroup multiplication, clusters."""
