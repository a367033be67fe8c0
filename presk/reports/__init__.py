"""What the compiler did, for people: `presk explain`, `presk memory`, diagrams and equations."""
