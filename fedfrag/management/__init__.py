"""Looking into a pool and changing it, alike for a simulation and a deployment, served or not."""
