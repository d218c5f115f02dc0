"""From the results to the docs' tables and chart."""
