#pragma once

#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <string>

#include "packdot/engine.h"

namespace packdot::server {

/// Any thread may use it.
class Metrics {
 public:
  Metrics();

  /// `path` is one of the server's own, or labels would grow without bound.
  void count(std::string_view path, int status);
  void time(const Response& finished);
  /// In Prometheus's text format.
  std::string text(const EngineStatus& engine) const;

 private:
  prometheus::Histogram& histogram(const std::string& name, const std::string& help);

  prometheus::Registry registry_;
  prometheus::Family<prometheus::Counter>& responses_;
  prometheus::Histogram& first_token_;
  prometheus::Histogram& later_token_;
};

}  // namespace packdot::server
