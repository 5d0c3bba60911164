# Writes reference.csv and reference.json: R's model matrices, and its fits with absorbed terms.
# Run from this folder with Rscript reference.R. It needs survival, Hmisc and jsonlite.
library(splines)
library(survival)
set.seed(20270102)

n <- 240
d <- data.frame(
  x = round(rnorm(n), 3), z = round(rnorm(n, 1), 3), age = round(runif(n, 20, 80), 1),
  tumor = round(rexp(n) + 0.1, 3), tumor.size = round(rlnorm(n), 3), count = rpois(n, 3),
  stage = sample(1:4, n, TRUE), smoker = rbinom(n, 1, 0.4), class = sample(1:3, n, TRUE),
  sex = sample(c("f", "m"), n, TRUE), site = sample(c("north", "south", "west"), n, TRUE),
  treated = runif(n) < 0.5, on.statin = runif(n) < 0.4,
  y = round(rnorm(n), 3), time = sample(n), event = rbinom(n, 1, 0.7),
  probe1 = round(rnorm(n), 3), probe2 = round(rnorm(n), 3), probe3 = round(rnorm(n), 3)
)
d$set <- rep(1:(n / 3), each = 3)
d$case <- c(replicate(n / 3, sample(c(1, 0, 0))))
d$school <- rep(sample(8:18, n / 3, TRUE), each = 3)
d$twin <- rep(sample(c("dz", "mz"), n / 3, TRUE), each = 3)
d$job <- rep(c("clerk", "farmer", "smith"), n / 3)
write.csv(d, "reference.csv", row.names = FALSE)

rcs <- function(x, parms = 5) {
  if (length(parms) == 1) Hmisc::rcspline.eval(x, nk = parms, inclx = TRUE)
  else Hmisc::rcspline.eval(x, knots = parms, inclx = TRUE)
}

one <- function(...) { choices <- c(...); choices[sample.int(length(choices), 1)] }
# Each # of a pattern is filled by the next argument.
fill <- function(pattern, ...) {
  for (part in list(...)) pattern <- sub("#", part, pattern, fixed = TRUE)
  pattern
}
continuous <- function() one("x", "z", "age", "tumor", "tumor.size")
positive <- function() one("age", "tumor", "tumor.size")
comparison <- function() one(
  "x > 0", "z <= 1", "age >= 50", "tumor.size < 1", "stage == 4", "stage != 1", "count > 2",
  'sex == "m"', "site != 'west'", "treated", "on.statin", "smoker", "!treated", "!smoker",
  "!x > 0.5", "stage %in% c(2, 3)", 'site %in% c("north", "west")', "!count %in% 1:3",
  "count %% 2 == 0", "age > median(age)", "x + z > 1", "x^2 > 0.5", "treated == TRUE",
  "stage + smoker %in% 1 > 2", "class == 2"
)
condition <- function() switch(sample.int(5, 1),
  comparison(),
  fill("# # #", comparison(), one("&", "|"), comparison()),
  fill("(#) # #", comparison(), one("&", "|"), comparison()),
  fill("# # # # #", comparison(), one("&", "|"), comparison(), one("&", "|"), comparison()),
  fill("!(# # #)", comparison(), one("&", "|"), comparison())
)
operand <- function() switch(sample.int(4, 1),
  continuous(), fill("(#)", comparison()), one("2", "0.5", "count", "treated", "-z"),
  fill(one("#^2", "-#^2", "# %/% 2", "# %% 3", "mean(#)", "sd(#)", "2^-#"), one("x", "z", "count"))
)
number <- function() switch(sample.int(10, 1),
  continuous(),
  one(continuous(), "count", "stage", "smoker"),
  fill("I(# # # # #)", continuous(), one("+", "-", "*"), operand(), one("+", "-", "*"), operand()),
  fill("I((#) + (#) + #)", comparison(), comparison(), one("treated", "on.statin", "smoker")),
  fill(one("log(#)", "log(#, 2)", "log10(#)", "sqrt(#)", "log1p(#)", "I(x / #)", "I(#^-1)"), positive()),
  fill(one("scale(#)", "abs(#)", "round(#, 1)", "pmin(#, 1) ", "I(#^2)", "rank(#)", "floor(#)"), one("x", "z")),
  fill(one("ns(#, df = 3)", "ns(#, 2)", "bs(#, df = 4)", "poly(#, 2)", "poly(#, 2, raw = TRUE)", "rcs(#, 4)"), continuous()),
  fill("ifelse(#, #, #)", condition(), continuous(), one("0", "z")),
  fill("as.numeric(#)", one(condition(), "factor(site)", "cut(age, 3)")),
  one("I(x - mean(x[smoker == 0]))", "I(age / IQR(age))", "pmax(z, quantile(z, 0.1))", "I(tumor / max(tumor))")
)
category <- function() switch(sample.int(5, 1),
  one("sex", "site", "treated", "on.statin"),
  one("sex", "site", "factor(stage)", "as.factor(smoker)", "factor(class)"),
  one('relevel(factor(site), ref = "south")', "factor(stage, levels = c(4, 3, 2, 1))",
      "C(factor(class), contr.sum)", "C(factor(site), contr.helmert)", "interaction(sex, treated)",
      'factor(class, labels = c("a", "b", "c"))', "ordered(class)"),
  one("cut(age, c(0, 40, 60, Inf))", "cut(age, 3)", "cut(count, c(0, 2, 4, 99), right = FALSE)",
      "cut(x, quantile(x, 0:3 / 3), include.lowest = TRUE)", "cut(age, seq(20, 80, by = 20), include.lowest = T)"),
  fill(one("I(#)", "I(#)", "(z > 1 & #)"), condition())
)
factors <- function(count) replicate(count, if (runif(1) < 0.55) number() else category())
piece <- function() {
  pattern <- one("#", "#", "#", "# * #", "# * #", "#:#", "# / #", "(# + #)^2", "(# + # + #)^2",
                 "# * (# + #)", "# %in% #", "# * # * #", "(# + #):#")
  do.call(fill, c(pattern, as.list(factors(lengths(regmatches(pattern, gregexpr("#", pattern)))))))
}
draw <- function() {
  if (runif(1) < 0.05) {
    f <- factors(3)
    return(fill("(# + # + #)^2 - #:#", f[1], f[2], f[3], f[2], f[1]))
  }
  paste0(paste(replicate(sample.int(3, 1), piece()), collapse = " + "), one(rep("", 12), " - 1", " + 0"))
}

# A column space is known by its dimension, and by how much of three random vectors lies in it.
probes <- as.matrix(d[c("probe1", "probe2", "probe3")])
space <- function(terms) {
  x <- model.matrix(as.formula(paste("y ~", terms)), d)
  x <- x[, colSums(x^2) > 0, drop = FALSE]
  parts <- svd(scale(x, FALSE, sqrt(colSums(x^2))))
  basis <- parts$u[, parts$d > 1e-9, drop = FALSE]
  # Spaces that rounding decides, or that hold nearly everything, would test nothing.
  if (any(parts$d > 1e-12 & parts$d < 1e-6) || ncol(basis) > n / 3) return(NULL)
  list(terms = terms, rank = ncol(basis), held = colSums(crossprod(basis, probes)^2))
}
spaces <- list()
while (length(spaces) < 600) spaces <- c(spaces, Filter(length, list(space(draw()))))

shown <- c(1:6, which.min(d$age), which.max(d$age))
columns <- function(terms) unname(model.matrix(as.formula(paste("y ~", terms)), d)[shown, -1, drop = FALSE])
exact <- c(
  "ns(age, df = 4)", "splines::ns(age, 1)", "ns(age, knots = c(40, 60), Boundary.knots = c(30, 70))",
  "bs(age, df = 5)", "bs(age)", "bs(age, knots = c(40, 60), degree = 2, Boundary.knots = c(0, 100))",
  "rcs(age)", "rcs(age, 3)", "rcs(age, 7)", "rcs(x, c(-1, 0, 0.5, 1))", "poly(age, 3)",
  "poly(x, 2, raw = TRUE)", "scale(age)", "scale(age, center = FALSE)", "scale(age, 50, 10)",
  'relevel(factor(stage), ref = "3")', "relevel(factor(site), 2)", "factor(stage, levels = 4:1)",
  'factor(stage, c("2", "1", "3", "4"))', "C(factor(stage), contr.sum)", "C(factor(stage), contr.helmert)",
  "C(factor(stage), contr.poly)", "C(factor(stage), contr.SAS)", "cut(age, 4)", "cut(age, 4, labels = FALSE)",
  "cut(count, c(0, 2, 4, 99), right = FALSE)", 'relevel(cut(age, c(0, 40, 60, Inf)), "(40,60]")',
  "interaction(sex, site)", "I(x^2)", "I(-x^2)", "I(2^x^2)", "I(2 * count %% 3)", "I(-count %/% 2)",
  "I(age > 50 & (stage == 4))", "I((age > 50) + (stage > 2) + (smoker == 1))", "I(treated + on.statin)",
  "I(treated - on.statin)", "I(age / tumor.size)", "I(treated == TRUE | !smoker & x > 0)",
  "I(stage %in% c(1, 4))", "as.integer(age)", "as.numeric(cut(age, c(0, 10, 50, 100)))",
  "log(age, base = 10)", "I(x / sd(x, na.rm = TRUE))", "ceiling(x)", "qlogis(age / 100)", "x %in% sex"
)

cox <- function(terms) coef(coxph(as.formula(paste("Surv(time, event) ~", terms)), d))
conditional <- function(terms) coef(clogit(as.formula(paste("case ~ strata(set) +", terms)), d))
absorbed <- list(
  cox = sapply(c("x * sex + strata(sex)", "site * sex + z + strata(sex)", "site:strata(sex)"), cox),
  conditional = sapply(c("site * twin", "x * twin * school", "job + job:school"), conditional)
)
absorbed <- lapply(absorbed, lapply, function(estimates) as.list(estimates[!is.na(estimates)]))

jsonlite::write_json(
  list(spaces = spaces, shown = shown, columns = sapply(exact, columns, simplify = FALSE), absorbed = absorbed),
  "reference.json", digits = 11, auto_unbox = TRUE
)
