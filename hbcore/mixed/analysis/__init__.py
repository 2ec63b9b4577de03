"""What follows a fit or a posterior: intervals for predictions, simulation, residuals and checks."""
