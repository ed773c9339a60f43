"""Covariance estimators."""
