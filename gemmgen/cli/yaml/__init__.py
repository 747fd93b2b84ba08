"""`--yaml`: hipBLASLt's profile logs and files of tests."""
