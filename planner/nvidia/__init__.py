"""Products that cuSPARSE or cuSPARSELt can serve."""
