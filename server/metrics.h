#pragma once

#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <string>

#include "packdot/engine.h"

namespace packdot::server {

/// A number that the model's side keeps: a counter if its name ends in "_total", or else a gauge.
struct Reading {
  template <class Number>
  Reading(std::string_view name, const char* help, Number value)
      : name(name), help(help), value(static_cast<double>(value)) {}

  std::string_view name;
  const char* help;
  double value;
};

/// Any thread may use it.
class Metrics {
 public:
  Metrics();

  /// `path` is one of the server's own, or labels would grow without bound.
  void count(std::string_view path, int status);
  void time(const Response& finished);
  /// In Prometheus's text format.
  std::string text(std::initializer_list<Reading> readings) const;

 private:
  prometheus::Histogram& histogram(const std::string& name, const std::string& help);

  prometheus::Registry registry_;
  prometheus::Family<prometheus::Counter>& responses_;
  prometheus::Histogram& first_token_;
  prometheus::Histogram& later_token_;
};

}  // namespace packdot::server
