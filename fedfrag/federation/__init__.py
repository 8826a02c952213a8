"""The Flower apps, their strategies, and the byte meter."""
