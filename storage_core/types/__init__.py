"""The type system: Paimon's data types, their spelling, their Arrow twins, and their values."""
