"""A marker's distribution given other variables, for the sieve and for imputation.

It is an exponential tilt of one free distribution: a value x has a chance proportional to
p(x) exp(sum of coefficient * term * feature). A *feature* is a function of x, and a *term* is a
function of the other variables, the *conditions*.
"""
