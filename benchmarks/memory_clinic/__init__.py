"""Diagnosis and quantification in a simulated memory clinic on real anatomy, beside its peers."""
