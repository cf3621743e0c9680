"""What runs inside a rank for a program that uses Hydra. docs/hydra.md describes the three ways to do so."""
