frozen_statistics: true
