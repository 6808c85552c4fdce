// The programs that were used last, by key. Safe to share between threads.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>

#include "launcher/program.h"

namespace tc {

class PlanCache {
 public:
  // Shared, so that a thread can finish a program that another has just evicted.
  using Entry = std::shared_ptr<const Program>;

  explicit PlanCache(size_t capacity) : capacity_(capacity) {}

  Entry find(const Words& key) {
    const std::lock_guard lock(mutex_);
    const auto found = index_.find(bytes_of(key));
    if (found == index_.end()) return nullptr;
    recent_.splice(recent_.begin(), recent_, found->second);
    return found->second->second;
  }

  void insert(const Words& key, Entry program) {
    const std::lock_guard lock(mutex_);
    if (index_.count(bytes_of(key))) return;
    recent_.emplace_front(bytes_of(key), std::move(program));
    index_.emplace(recent_.front().first, recent_.begin());
    if (recent_.size() > capacity_) {
      index_.erase(recent_.back().first);
      recent_.pop_back();
    }
  }

 private:
  using Recent = std::list<std::pair<std::string, Entry>>;

  const size_t capacity_;
  std::mutex mutex_;
  Recent recent_;
  // Its keys view the strings in `recent_`.
  std::unordered_map<std::string_view, Recent::iterator> index_;
};

}  // namespace tc
