"""Warp-specialised attention for the H100 and H200, in Gluon. It takes its masking rules from `tiling`."""
