# Writes reference.csv (simulated) and reference.json (survival's and survey's values on it, and on
# the Wilms cohort). Run it in this folder: Rscript reference.R
library(survival)
library(survey)
set.seed(11)
n <- 160
d <- data.frame(id = 1:n, x = round(rnorm(n), 2), z = rbinom(n, 1, 0.4), s = sample(c("a", "b"), n, TRUE),
                o = round(runif(n, -0.5, 0.5), 2), p = round(runif(n, 0.3, 1), 2), entry = rpois(n, 1))
onset <- ceiling(rexp(n, 0.06 * exp(0.6 * d$x - 0.5 * d$z)))
censor <- sample(1:15, n, TRUE)
d$time <- d$entry + pmin(onset, censor)
d$event <- as.integer(onset <= censor)
d$subcohort <- as.integer(runif(n) < 0.45)
write.csv(d, "reference.csv", row.names = FALSE)
new <- data.frame(x = 0.5, z = 1, o = 0.2, s = "b")

describe <- function(fit, data, weighted) {
  values <- list(params = unname(coef(fit)), robust = sqrt(diag(fit$var)), llf = fit$loglik[2],
                 martingale = unname(resid(fit))[1:25], score = unname(resid(fit, "score"))[1:25, ],
                 dfbeta = unname(resid(fit, "dfbeta"))[1:25, ],
                 schoenfeld = unname(sort(resid(fit, "schoenfeld")[, 1]))[1:25])
  plain <- update(fit, . ~ ., data = data, cluster = NULL, robust = FALSE)
  curve <- summary(survfit(plain, newdata = new), times = c(3, 9))
  values$hazard <- curve$cumhaz
  if (!weighted) {
    values$nonrobust <- sqrt(diag(fit$naive.var))
    values$hazard_se <- curve$std.chaz
    values$zph <- lapply(c(km = "km", identity = "identity", log = "log"),
                         function(g) unname(cox.zph(plain, g)$table[, "chisq"]))
  }
  values
}

grid <- list()
for (ties in c("efron", "breslow")) for (left in c("Surv(time, event)", "Surv(entry, time, event)"))
  for (right in c("x + z", "x + z + strata(s)", "x + z + offset(o)")) for (weighted in c(FALSE, TRUE)) {
    text <- paste(left, "~", right)
    d$w <- if (weighted) 1 / d$p else 1
    fit <- eval(bquote(coxph(.(as.formula(text)), d, weights = w, ties = .(ties), cluster = id, model = TRUE,
                             control = coxph.control(eps = 1e-11, toler.chol = 1e-13))))
    grid[[length(grid) + 1]] <- c(list(formula = text, ties = ties, weighted = weighted), describe(fit, d, weighted))
  }

rows <- survSplit(Surv(entry, time, event) ~ ., d, cut = c(4, 8), episode = "period")
fit <- coxph(Surv(entry, time, event) ~ x + z + x:I(period - 1), rows, weights = 1 / p, cluster = id)
varying <- list(params = unname(coef(fit)), robust = sqrt(diag(fit$var)))

named <- function(formula, data, stratum) {
  data$stratum <- data[[stratum]]
  sample <- data[data$event == 1 | data$subcohort == 1, ]
  methods <- c(prentice = "Prentice", "self-prentice" = "SelfPrentice", "lin-ying" = "LinYing",
               "borgan-i" = "I.Borgan", "borgan-ii" = "II.Borgan")
  lapply(methods, function(method) {
    fit <- if (grepl("Borgan", method))
      cch(formula, sample, ~subcohort, ~id, ~stratum, table(data$stratum), method)
    else cch(formula, sample, ~subcohort, ~id, cohort.size = nrow(data), method = method)
    list(params = unname(drop(coef(fit))), bse = unname(sqrt(diag(fit$var))))
  })
}

wilms <- with(nwtco, data.frame(id = seqno, time = edrel, event = rel, unfavorable = histol - 1, local = instit,
                                advanced = as.integer(stage >= 3), age = round(age / 12, 4),
                                subcohort = as.integer(in.subcohort)))
model <- Surv(time, event) ~ unfavorable + advanced + age
two <- twophase(list(~id, ~id), strata = list(NULL, ~interaction(event, local)),
                subset = ~I(event == 1 | subcohort == 1), data = wilms)
estimates <- function(fit) list(params = unname(coef(fit)), bse = unname(sqrt(diag(vcov(fit)))))
study <- c(named(model, wilms, "local"), list(ipw = estimates(svycoxph(model, two)), full = estimates(coxph(model, wilms))))

jsonlite::write_json(list(survival = format(packageVersion("survival")), grid = grid, varying = varying,
                          delayed = named(Surv(entry, time, event) ~ x + z, d, "s"), wilms = study),
                     "reference.json", digits = 10, auto_unbox = TRUE)
