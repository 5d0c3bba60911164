# Writes case_cohort.json: coxph's fits of Prentice's and Barlow's estimators to reference.csv, laid out
# as published analyses do, and the spread of cchs over its random swaps. Run it in this folder.
library(survival)
library(cchs)
d <- read.csv("reference.csv")
d$clinic <- paste(d$s, d$id %% 3)
sample <- d[d$event == 1 | d$subcohort == 1, ]
fit <- function(right, rows, ties, ...) {
  found <- coxph(as.formula(paste("Surv(entry, time, event) ~", right)), rows, weights = w, cluster = id,
                 ties = ties, control = coxph.control(eps = 1e-11, toler.chol = 1e-13))
  list(right = right, ties = ties, params = unname(coef(found)), robust = sqrt(diag(found$var)), ...)
}

# A case from outside the subcohort enters just before its event. Times are whole numbers.
prentice <- transform(sample, entry = ifelse(subcohort == 1, entry, time - 0.5), w = 1)
members <- transform(sample[sample$subcohort == 1, ], time = time - 0.5 * event, event = 0, w = 1 / mean(d$subcohort))
barlow <- rbind(members, transform(sample[sample$event == 1, ], entry = time - 0.5, w = 1))
fits <- list()
for (ties in c("efron", "breslow")) for (right in c("x + z", "x + z + strata(clinic)"))
  fits <- c(fits, list(fit(right, prentice, ties, estimator = "prentice"), fit(right, barlow, ties, estimator = "barlow")))

one <- d[d$s == "a", ]
part <- cch(Surv(entry, time, event) ~ x + z, one[one$event == 1 | one$subcohort == 1, ], ~subcohort, ~id,
            cohort.size = nrow(one))

wilms <- with(nwtco, data.frame(time = edrel, event = rel, unfavorable = histol - 1, local = instit,
                                advanced = as.integer(stage >= 3), age = round(age / 12, 4), member = in.subcohort))
wilms$size <- ave(wilms$time, wilms$local, FUN = length)
wilms <- wilms[wilms$event == 1 | wilms$member, ]
set.seed(1)
swaps <- replicate(200, {
  found <- cchs(Surv(time, event) ~ unfavorable + advanced + age, wilms, inSubcohort = member, stratum = local,
                cohortStratumSizes = size, precision = 1)
  unname(c(coef(found), sqrt(diag(found$var))))
})
jsonlite::write_json(list(cchs = format(packageVersion("cchs")), fits = fits,
                          subset = list(params = unname(drop(coef(part))), bse = unname(sqrt(diag(part$var)))),
                          swaps = list(mean = rowMeans(swaps), sd = apply(swaps, 1, sd))),
                     "case_cohort.json", digits = 10, auto_unbox = TRUE)
