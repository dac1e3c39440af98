"""Guards for what sm_90 added: mbarriers, bulk copies, wgmma and clusters. docs/hopper.md describes them."""
