"""The tables of the LPR thesis (Hage 2025) and of the AAR paper, with our results beside the published ones.

A report has a paper's tables only if some of its runs follow that paper's protocol.
"""
