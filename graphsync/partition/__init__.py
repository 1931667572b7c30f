"""Splits one run of a graph by rows over the workers. A graph goes in, and a plan comes out.

The method is GSPMD's (Xu et al., 2021), with no annotations. Nothing here communicates.
"""
